"""Looking at a model: is it right, how fast is it, and where do its tokens go?"""
