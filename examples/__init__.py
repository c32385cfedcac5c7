"""Scripts to copy from. README.md says what each shows."""
