"""What leaves the workbench: saved files, baked models and lm-eval."""
