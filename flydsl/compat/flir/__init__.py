"""FLIR, the language's earlier form, over `fx`."""
