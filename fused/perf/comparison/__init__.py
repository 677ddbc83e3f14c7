"""Two sides, case by case: the result, its statistics, its stored form and its views."""
