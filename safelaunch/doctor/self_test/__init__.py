"""`doctor --self-test`: small real jobs, disturbed and resumed on this machine."""
