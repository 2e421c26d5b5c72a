# load_dataset("wormbench") takes any folder of that name for the dataset, and would serve whatever
# tables it finds in the source code. This makes it stop instead, with the fix in its message.
configs:
  - config_name: default
    data_files: "this is wormbench's source code, not its dataset - pass the folder made by `wormbench data build`"
