"""Plants faults in a scratch repository, and checks what the commands make of them."""
