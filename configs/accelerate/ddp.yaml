# Plain data parallelism on one node. Host RAM peaks while the ranks load the model: one copy each,
# unless safelaunch shares it.
#
#   safelaunch --config_file configs/accelerate/ddp.yaml --num_processes 4 train.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 8 # over all nodes
