"""What the plug-ins share: their settings, and a Megatron policy, quantized once it is loaded."""
