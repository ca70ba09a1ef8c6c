"""What a schedule function can say, and how that constrains a kernel's plan."""
