"""The engine as a Gymnasium VectorEnv, an SB3 VecEnv and a TorchRL EnvBase. Nothing here is public."""
