"""What makes a kernel a torch op: its schema, autograd and autocast."""
