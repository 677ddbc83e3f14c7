"""`fused.record_calls`: the calls that a run makes of one op, to race a kernel on."""
