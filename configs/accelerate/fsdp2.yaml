# FSDP2 with sharded checkpoints, so that no rank gathers the whole model or optimizer to save.
# Needs accelerate 1.6 or newer. `accelerate merge-weights` turns a checkpoint into one file.
#
#   safelaunch --config_file configs/accelerate/fsdp2.yaml train.py
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 8 # over all nodes
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_cpu_ram_efficient_loading: true # transformers 5 still loads on every rank
  fsdp_offload_params: false # true moves 16 bytes a parameter to the host
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
