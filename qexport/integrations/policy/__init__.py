"""What the plug-ins for slime and NeMo RL share: a Megatron policy, quantized once it is loaded."""
