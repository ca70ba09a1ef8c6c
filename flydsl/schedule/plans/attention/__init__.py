"""Plans for regions that hold attention or its gradients."""
