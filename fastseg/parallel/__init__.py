"""Where tasks run, and what each may use."""
