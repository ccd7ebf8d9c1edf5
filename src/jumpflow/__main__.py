from jumpflow.cli import launch_program

launch_program()
