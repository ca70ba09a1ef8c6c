"""The tensor IR: its nodes, what they mean, and what makes them valid."""
