"""DeepSpeed and FSDP: set-up, saves and resumes without their spikes in host RAM.

The low-memory paths change where bytes wait, never a collective or a file's contents. So each is
safe on one rank alone, and can be abandoned midway.
"""
