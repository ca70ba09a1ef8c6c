"""The import path of FLIR, the language's earlier form."""
