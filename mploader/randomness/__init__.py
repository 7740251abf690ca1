"""Random draws that follow a row's key, and the seeding of the generators that user code uses."""
