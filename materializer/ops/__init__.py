"""What on-call engineers ask of a replica."""
