"""What is found in a script's syntax tree."""

import pytest

from safelaunch.job.policy import Loading, Lora
from tests.jobs.plan_models import LLAMA_2_7B, write_llama
from tests.jobs.plan_reading import job_in, write


@pytest.fixture
def read(tmp_path):
    write_llama(tmp_path / "models" / "llama", LLAMA_2_7B)
    write(tmp_path, {"zero3.json": '{"zero_optimization": {"stage": 3}}'})

    def read(source, arguments="", **options):
        write(tmp_path, {"train.py": source})
        return job_in(tmp_path, f"train.py {arguments}", **options)

    return read


def test_literals_are_found_and_nothing_is_run(read, tmp_path):
    job = read(f"""
        open({str(tmp_path / "ran")!r}, "w")
        NAME = "models/llama"
        config = {{"zero_optimization": {{"stage": 2, "cpu_offload": True}}, "lr": compute()}}
        tokenizer = AutoTokenizer.from_pretrained("something/else")
        bits = BitsAndBytesConfig(load_in_4bit=True)
        model = AutoModel.from_pretrained(NAME, torch_dtype=torch.float16, quantization_config=bits)
        model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"]))
        args = TrainingArguments("out", deepspeed=config, dataloader_num_workers=2 * 3)
        Trainer(model, args).train(resume_from_checkpoint="checkpoint-1000")
        """)
    assert not (tmp_path / "ran").exists()
    assert (job.model.name, job.output_dir) == ("models/llama", "out")
    assert job.loading == Loading("float16", True, 4, True)
    assert (job.strategy, job.engine.optimizer_offload) == ("zero2", "cpu")
    assert job.training.lora == Lora(4, ("q_proj",))
    assert job.training.resumes and job.training.loader_workers == 6


@pytest.mark.parametrize(
    "expression",
    [
        'f"{ROOT}/llama"',
        'ROOT + "/llama"',
        'os.path.join(ROOT, "llama")',
        'str(Path(ROOT) / "llama")',
        'os.environ.get("UNSET", "models/llama")',
        'os.environ["MODEL"]',
        '{"big": "models/llama"}["big"]',
        "args.weights",
    ],
)
def test_names_that_are_put_together(read, expression):
    source = f"""
        ROOT = "models"
        parser.add_argument("--weights", default="models/llama")
        AutoModel.from_pretrained({expression})
        """
    assert read(source, environ={"MODEL": "models/llama"}).model.name == "models/llama"


def test_code_beats_flags_and_flags_beat_defaults(read):
    source = """
        parser.add_argument("--weights", default="elsewhere")
        AutoModel.from_pretrained(args.weights, dtype=torch.float32)
        """
    job = read(source, "--weights models/llama --dtype bfloat16")
    assert (job.model.name, job.loading.dtype) == ("models/llama", "float32")


@pytest.mark.parametrize(("arguments", "lora"), [("", None), ("--tune", Lora(2))])
def test_a_branch_is_followed_as_the_flags_decide(read, arguments, lora):
    source = """
        parser.add_argument("--tune", action="store_true")
        if args.tune:
            LoraConfig(r=2)
        """
    assert read(source, arguments).training.lora == lora


@pytest.mark.parametrize(
    "source",
    [
        'NAME = "models/llama"\nNAME = pick()\nAutoModel.from_pretrained(NAME)',
        "a = b\nb = a\nAutoModel.from_pretrained(a)",
        'AutoModel.from_pretrained("a" * 10**12)',
        "def broken(:",
        "x = " + "[" * 5000,
        "x = 1" + " + 1" * 20_000,
    ],
    ids=["reassigned", "circular", "huge", "syntax", "deep", "long"],
)
def test_what_cannot_be_known_is_not_guessed(read, source):
    job = read(source)
    assert (job.model, job.notes) == (None, ())


def test_a_choice_between_models_is_a_doubt(read):
    job = read("""
        if big():
            AutoModel.from_pretrained("models/llama")
        else:
            AutoModel.from_pretrained("models/tiny")
        """)
    assert job.in_doubt and "planned for models/llama" in job.guesses[-1]


@pytest.mark.parametrize(
    ("lines", "sharded"),
    [("{arguments}\n{load}", True), ("{load}\n{arguments}", False)],
)
def test_zero_init_needs_the_arguments_before_the_model(read, lines, sharded):
    load = 'AutoModel.from_pretrained("models/llama")'
    source = lines.format(load=load, arguments='TrainingArguments(deepspeed="zero3.json")')
    assert read(source).engine.loads_sharded is sharded


def test_a_reference_model_is_a_second_copy_but_a_reload_to_merge_is_not(read):
    load = 'AutoModel.from_pretrained("models/llama")\n'
    assert read(load * 2 + "trainer.train()").loading.copies == 2
    assert read(load + "trainer.train()\n" + load).loading.copies == 1


def test_freezing_in_a_local_module_is_noticed(read, tmp_path):
    source = 'import tools\nTrainer(AutoModel.from_pretrained("models/llama"))'
    assert not read(source).training.may_freeze
    write(tmp_path, {"tools.py": "p.requires_grad = False"})
    assert read(source).training.may_freeze


def test_a_script_behind_python_or_a_module_name_is_read(read, tmp_path):
    read('AutoModel.from_pretrained("models/llama")')
    assert job_in(tmp_path, "python3 -u train.py", launcher="none").model
    assert job_in(tmp_path, "train", module=True).model
