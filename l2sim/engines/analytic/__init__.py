"""The closed-form model: reuse distances wave by wave, and a roofline."""
