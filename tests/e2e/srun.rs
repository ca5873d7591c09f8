//! `srun` refuses what it would run wrongly, and the job then fails.

use std::process::Command;

use crate::harness::*;

/// The script works in the folder `files`, and its output goes to the file `NAME.out` there.
fn submit(bed: &Testbed, name: &str, options: &str, body: &str) {
    let script = format!("#!/bin/bash\n#SBATCH -J {name} -o {name}.out {options}\n{body}");
    let folder = format!("--sbatch=--chdir={}", bed.dir.open_folder("files"));
    let manifest = gpujob(bed, &["import", "slurm", "-", &folder], &script).exits(0).text();
    bed.kube.try_kubectl(&["create", "-f", "-"], &manifest).unwrap();
}

/// Returns the output of the job that was submitted under this name.
#[track_caller]
fn ends(bed: &Testbed, name: &str, phase: &str) -> String {
    let jobs = bed.kube.kubectl("get gj -o jsonpath={.items[*].metadata.name}");
    bed.ends(jobs.split(' ').find(|job| job.starts_with(name)).unwrap(), phase);
    bed.file(&format!("{name}.out"))
}

#[test]
fn an_mpi_program_is_not_run_as_separate_processes() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let source = "#include <stdio.h>\nvoid MPI_Init() {}\nint main() { MPI_Init(); puts(\"solved\"); }";
    let mut compiler = Command::new("cc");
    compiler.args(["-x", "c", "-", "-o", "solver"]).current_dir(bed.dir.open_folder("files"));
    testbed::run(&mut compiler, source).unwrap();
    bed.dir.write("files/solver.py", "from mpi4py import MPI\n");
    submit(&bed, "compiled", "-n3", "srun ./solver\necho finished");
    submit(&bed, "python", "-n3", "srun python3 -u solver.py");
    submit(
        &bed,
        "alone",
        "-n3",
        "srun -n1 ./solver\nsrun --mpi=none ./solver\nsrun ls ./solver >/dev/null\nsrun echo solved",
    );

    let output = ends(&bed, "compiled", "Failed");
    assert_says(&output, &["./solver uses MPI", "finished"]);
    assert!(!output.contains("solved"), "{output}");
    assert_says(ends(&bed, "python", "Failed"), &["solver.py uses MPI"]);
    assert_eq!(ends(&bed, "alone", "Succeeded"), "solved\n".repeat(7));
}

#[test]
fn two_steps_are_not_given_the_same_gpu() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&[]);
    let beside_another = |flag: &str| {
        format!(
            "srun --exact -n1 --gpus-per-task=1 sh -c 'touch $SLURM_TMPDIR/on; while test -e $SLURM_TMPDIR/on; do sleep 0.1; done' &
             until test -e $SLURM_TMPDIR/on; do sleep 0.1; done
             srun --exact -n1 {flag} echo beside
             rm $SLURM_TMPDIR/on; wait
             srun --exact -n1 --gpus-per-task=1 echo afterwards"
        )
    };
    for (name, flag) in [("per-task", "--gpus-per-task=1"), ("gres", "--gres=gpu:1")] {
        submit(&bed, name, "-n2 --gpus=2", &beside_another(flag));
        let output = ends(&bed, name, "Failed");
        assert_says(&output, &["another srun has the GPUs", "afterwards"]);
        assert!(!output.contains("beside"), "{output}");
    }
    for (name, flag) in [("overlap", "--overlap --gpus-per-task=1"), ("cpu", "--gres=none")] {
        submit(&bed, name, "-n2 --gpus=2", &beside_another(flag));
        assert_eq!(ends(&bed, name, "Succeeded"), "beside\nafterwards\n");
    }
}
