"""What a job reads (`Inputs`), how it prompts (`PromptFormat`) and how it runs (`Plan`), and building it from those."""
