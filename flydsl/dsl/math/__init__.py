"""`fx.math`, built from hardware instructions with no device library. `bounds` says how accurate it is."""
