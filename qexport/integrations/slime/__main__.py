from qexport.integrations.policy.launch import run_script
from qexport.integrations.slime import plug_in

if __name__ == "__main__":
    run_script("qexport.integrations.slime", plug_in)
