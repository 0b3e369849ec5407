# ZeRO-3 with everything on the GPUs: the least host RAM of any way to train all of a large model.
# Build TrainingArguments or the Accelerator before the model, or each rank loads a whole copy.
#
#   safelaunch --config_file configs/accelerate/zero3.yaml train.py
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
num_machines: 1
num_processes: 8 # over all nodes
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true # shard each layer as it is built
  # true writes model.safetensors at each save, for 2 bytes a parameter on rank 0.
  # With false, run the checkpoint's zero_to_fp32.py afterwards.
  zero3_save_16bit_model: false
  offload_optimizer_device: none
  offload_param_device: none
