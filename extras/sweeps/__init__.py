"""Many runs of train.py, planned, started and compared as one."""
