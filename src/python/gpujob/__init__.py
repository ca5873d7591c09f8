"""Runs Python functions and commands on the GPUs of a gpujob cluster."""
