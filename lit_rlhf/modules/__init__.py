"""The LightningModules that every algorithm builds on."""
