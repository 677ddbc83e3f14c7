"""`replace={reference: kernel}`: a rule that is made from a user's function."""
