"""What calls use and cost, and what each key and provider may use."""
