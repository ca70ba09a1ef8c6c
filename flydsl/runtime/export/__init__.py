"""Programs as files: saved, as Python source, and as C."""
