"""DeepSpeed's and FSDP's low-memory set-up, saves and resumes."""
