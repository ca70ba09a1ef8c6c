"""Plans for grouped products. They are those of dots, chosen for a group of the usual length."""
