"""The budget, cgroups, swap and the watchdog."""
