"""Whether two results agree. Races and replacements share it, and only `float64` needs torch."""
