"""What `kcompile check` finds out about a program, with a SAT solver and no circuit."""
