"""Emulations of the parts of AWS that moto lacks. A method named after an API operation handles that operation."""
