"""Turns Python's control flow into run-time control flow.

`source` recompiles a function after three passes over its syntax tree: `jumps` replaces `return`, `break` and
`continue` with flags, `liveness` finds the variables that matter after each statement, and `transform` wraps the
statements in calls to `statements`. Those read and write the function's variables through `state`.
"""
