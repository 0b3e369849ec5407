# Public reports of host RAM use. The figures are the reporters'; the fields are model-labelled.
# Sources mix GB and GiB; all are taken as GB. Library versions are those current at `year`.
#
#   engine     torch, zero2, zero3, fsdp1 or fsdp2       offload   optimizer or both
#   sharded    zero.Init or efficient loading was on     phase     where the figure or the kill fell
#   used_gb    a measurement; `snapshot` if it is one look at the node, and not a peak so far
#   assumed    what the report leaves open, and what was taken in its place
#   vague      the report leaves open something that would change the figure several times over
- {id: blog-7b-load, year: 2023, billions: 7, ranks: 2, engine: fsdp1, sharded: true,
   phase: load, outcome: fit, used_gb: 33.4,
   url: "https://github.com/huggingface/blog/blob/main/ram-efficient-pytorch-fsdp.md"}
- {id: blog-70b, year: 2023, billions: 70, ranks: 8, nodes: 2, engine: fsdp1, sharded: true,
   mixed: true, ram_gb: 1000, phase: train, outcome: fit,
   url: "https://github.com/huggingface/blog/blob/main/ram-efficient-pytorch-fsdp.md"}
- {id: t0-3b-lora, year: 2023, billions: 3, engine: zero3, sharded: true, offload: both, lora: true,
   phase: train, outcome: fit, used_gb: 17.8, vague: true,
   assumed: "ZeRO-3 in float32; the table names neither stage nor dtype",
   url: "https://github.com/huggingface/peft/blob/main/README.md"}
- {id: mt0-xxl-lora, year: 2023, billions: 12, engine: zero3, sharded: true, offload: both,
   lora: true, phase: train, outcome: fit, used_gb: 52, vague: true,
   assumed: "ZeRO-3 in float32; the table names neither stage nor dtype",
   url: "https://github.com/huggingface/peft/blob/main/README.md"}
- {id: qlora-70b, year: 2024, billions: 70, ranks: 2, engine: fsdp1, sharded: true, offload: both,
   lora: true, bits: 4, dtype: bfloat16, gathers: false, phase: train, outcome: fit, used_gb: 107,
   url: "https://github.com/huggingface/peft/blob/main/docs/source/accelerate/fsdp.md"}
- {id: qlora-70b-swap, year: 2024, billions: 70, ranks: 2, engine: fsdp1, sharded: true,
   offload: both, lora: true, bits: 4, ram_gb: 138, phase: setup, outcome: fit,
   assumed: "its 10 GB of swap counts as RAM",
   url: "https://github.com/AnswerDotAI/fsdp_qlora/blob/main/benchmarks_03_2024.md"}
- {id: qlora-70b-no-swap, year: 2024, billions: 70, ranks: 2, engine: fsdp1, sharded: true,
   offload: both, lora: true, bits: 4, ram_gb: 128, phase: setup, outcome: killed,
   url: "https://github.com/AnswerDotAI/fsdp_qlora/blob/main/benchmarks_03_2024.md"}
- {id: t5-3b, year: 2021, billions: 3, engine: zero2, offload: optimizer, mixed: true,
   phase: train, outcome: fit, used_gb: 71, assumed: "stage 2, the only one that offloaded then",
   url: "https://github.com/huggingface/transformers/issues/9996"}
- {id: t5-11b, year: 2021, billions: 11, engine: zero2, offload: optimizer, mixed: true,
   phase: train, outcome: fit, used_gb: 234, assumed: "stage 2, the only one that offloaded then",
   url: "https://github.com/huggingface/transformers/issues/9996"}
- {id: t5-11b-4-gpus, year: 2021, billions: 11, ranks: 4, engine: zero2, offload: optimizer,
   mixed: true, phase: train, outcome: fit, used_gb: 240, snapshot: true,
   assumed: "stage 2, the only one that offloaded then",
   url: "https://github.com/huggingface/transformers/issues/9996"}
- {id: megatron-10b, year: 2020, billions: 10, engine: zero2, offload: optimizer, mixed: true,
   ram_gb: 1470, phase: train, outcome: fit, used_gb: 296, snapshot: true,
   url: "https://github.com/deepspeedai/DeepSpeed/blob/master/docs/_tutorials/zero-offload.md"}
- {id: gpt-j-6b, year: 2022, billions: 6, engine: zero3, sharded: true, offload: optimizer,
   mixed: true, phase: save, outcome: fit, used_gb: 100.2, vague: true,
   assumed: "optimizer offload, which the report does not state",
   url: "https://github.com/huggingface/transformers/issues/17258"}
- {id: gpt2-xl, year: 2022, billions: 1.5, engine: zero2, offload: optimizer, mixed: true,
   ram_gb: 60, phase: save, outcome: fit,
   url: "https://github.com/Xirider/finetune-gpt2xl/blob/main/README.md"}
- {id: llama-7b-fsdp, year: 2023, billions: 7, ranks: 2, engine: fsdp1, ram_gb: 256,
   phase: train, outcome: fit, url: "https://github.com/lm-sys/FastChat/issues/1200"}
- {id: 7b-8-ranks, year: 2023, billions: 7, ranks: 8, engine: torch, dtype: float32, ram_gb: 512,
   phase: load, outcome: other, used_gb: 208.3, snapshot: true,
   url: "https://github.com/lm-sys/FastChat/issues/114"}
- {id: llama-65b, year: 2023, billions: 65, ranks: 8, engine: torch, dtype: float16, ram_gb: 900,
   phase: load, outcome: killed, url: "https://github.com/hiyouga/LlamaFactory/issues/103"}
- {id: 13b-device-map, year: 2023, billions: 13, ranks: 8, engine: zero2, mixed: true,
   to_device: true, ram_gb: 256, phase: setup, outcome: killed,
   url: "https://github.com/hiyouga/LlamaFactory/issues/103"}
- {id: codegen-6b-twice, year: 2023, billions: 6, ranks: 8, engine: zero2, copies: 2, ram_gb: 256,
   phase: load, outcome: killed, assumed: "stage 2",
   url: "https://github.com/deepspeedai/DeepSpeed/issues/3458"}
- {id: 32b-zero2-save, year: 2026, billions: 32, ranks: 4, engine: zero2, mixed: true, lora: true,
   ram_gb: 250, phase: save, outcome: killed,
   assumed: "LoRA; the 250 GB at which the host froze is its RAM",
   url: "https://github.com/modelscope/ms-swift/issues/8193"}
- {id: qwen-32b-lora-save, year: 2024, billions: 32, ranks: 2, engine: zero3, sharded: true,
   lora: true, mixed: true, ram_gb: 64, phase: save, outcome: killed,
   url: "https://github.com/hiyouga/LlamaFactory/issues/3752"}
- {id: qwen3-vl-30b, year: 2026, billions: 30, ranks: 2, engine: zero3, lora: true, ram_gb: 482,
   phase: load, outcome: killed, url: "https://github.com/Roblox/FAI-RL/issues/66"}
- {id: qwen-35b-fsdp2, year: 2026, billions: 35, ranks: 16, engine: fsdp2, sharded: true,
   dtype: bfloat16, ram_gb: 2000, phase: load, outcome: killed,
   url: "https://github.com/modelscope/ms-swift/pull/9982"}
- {id: torchtune-70b-4-gpus, year: 2024, billions: 70, ranks: 4, engine: fsdp1, sharded: true,
   offload: both, dtype: bfloat16, ram_gb: 1000, phase: save, outcome: fit,
   url: "https://github.com/meta-pytorch/torchtune/pull/993"}
- {id: torchtune-70b-2-tb, year: 2024, billions: 70, ranks: 8, engine: fsdp1, sharded: true,
   offload: both, dtype: bfloat16, ram_gb: 2000, phase: save, outcome: fit,
   url: "https://github.com/meta-pytorch/torchtune/pull/993"}
- {id: torchtune-70b-1-tb, year: 2024, billions: 70, ranks: 8, engine: fsdp1, sharded: true,
   offload: both, dtype: bfloat16, ram_gb: 1000, phase: save, outcome: killed,
   url: "https://github.com/meta-pytorch/torchtune/pull/993"}
- {id: llama-2-70b-zero3, year: 2024, billions: 70, ranks: 4, engine: zero3, sharded: true,
   offload: both, mixed: true, ram_gb: 1024, phase: train, outcome: killed,
   assumed: "both offloads, and the phase",
   url: "https://github.com/deepspeedai/DeepSpeed/issues/5290"}
