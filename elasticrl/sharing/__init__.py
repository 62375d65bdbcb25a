"""Shows a trained policy to other people: videos, exported folders and the Hugging Face Hub."""
