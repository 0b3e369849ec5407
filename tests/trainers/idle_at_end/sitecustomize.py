"""For a script that frees its DDP model right after its last collective.

That joins gloo's threads with the GIL held, while one may need the GIL to free its last tensors.
The deadlock is torch's, and comes under any launcher.
"""

import os

if "LOCAL_RANK" in os.environ:
    import process_group
    import torch.distributed as dist

    def destroy_when_idle(*args, destroy=dist.destroy_process_group):
        destroy(*args)
        process_group.wait_until_idle()

    dist.destroy_process_group = destroy_when_idle
