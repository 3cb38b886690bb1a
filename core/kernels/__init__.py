"""The few operations that dominate a step, each as plain XLA and as faster twins behind one signature."""
