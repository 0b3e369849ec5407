"""An ordinary TRL script. Its texts are far shorter than TRL's `max_length`, as is usual."""

from dataclasses import dataclass

from datasets import Dataset
from plan_marks import mark, watch
from trl import ModelConfig, SFTConfig, SFTTrainer, TrlParser, get_peft_config


@dataclass
class ScriptArguments:
    words: int = 32  # in each text; each is one token
    max_eval_samples: int = 0


def main():
    script, training, model = TrlParser(
        [ScriptArguments, SFTConfig, ModelConfig]
    ).parse_args_and_config()
    vocabulary = ["the", "cat", "sat", "on", "a", "red", "mat"]
    texts = [
        " ".join(vocabulary[(row + at * at) % 7] for at in range(script.words - 1))
        for row in range(64)
    ]
    rows = Dataset.from_dict({"text": texts})

    mark("load")
    trainer = SFTTrainer(
        model=model.model_name_or_path,
        args=training,
        train_dataset=rows,
        eval_dataset=rows.select(range(script.max_eval_samples)) if training.do_eval else None,
        peft_config=get_peft_config(model),
    )
    mark("setup")
    watch(trainer)
    trainer.train()

    mark("final")
    trainer.save_model()


if __name__ == "__main__":
    main()
