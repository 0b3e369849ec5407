"""What the machine allows and uses: meminfo, cgroups and Slurm."""
