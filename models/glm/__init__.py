"""GLM-4.7 and GLM-4.5-Air (`glm4_moe`)."""
