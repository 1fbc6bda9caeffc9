"""Draft heads: small models that guess the trunk's next tokens from its states."""
