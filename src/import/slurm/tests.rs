use proptest::prelude::*;
use serde_json::{Value, json};

use super::{Folder, Submission};
use crate::{Imported, convert_script};

fn submission(script: &str) -> Submission {
    Submission { script: script.into(), folder: Folder::Shared("/shared".into()), ..Submission::default() }
}

fn import(options: &str) -> Result<Imported, String> {
    convert_script(&submission(&format!("#!/bin/bash\n#SBATCH {options}\nsrun ./train\n")))
}

fn step_of(imported: &Imported) -> Value {
    let mut step = imported.manifests[0]["spec"]["steps"][0].clone();
    let entry = |variable: &Value| (variable["name"].as_str().unwrap().to_owned(), variable["value"].clone());
    step["env"] = Value::Object(step["env"].as_array().unwrap().iter().map(entry).collect());
    step
}

#[test]
fn two_scripts_that_work_in_one_folder_have_a_file_each() {
    let paths = ["-J one", "-J other"].map(|options| {
        let step = step_of(&import(options).unwrap());
        let path = step["files"][0]["name"].as_str().unwrap().to_owned();
        assert!(step["script"].as_str().unwrap().contains(&format!("cp {path} ")));
        path
    });
    assert_ne!(paths[0], paths[1]);
}

#[test]
fn each_option_reaches_its_field() {
    let any_of = |values: &[&str]| json!({"attribute": "features", "operator": "In", "values": values});
    for (options, pointer, expected) in [
        ("-t 90", "/timeoutSeconds", json!(5400)),
        ("-t1:30", "/timeoutSeconds", json!(120)),
        ("--time 1:00:00", "/timeoutSeconds", json!(3600)),
        ("--time=2-1", "/timeoutSeconds", json!(176_400)),
        ("--time=0-01:30", "/timeoutSeconds", json!(5400)),
        ("--time=1-00:00:01", "/timeoutSeconds", json!(86_460)),
        ("--time=UNLIMITED", "/timeoutSeconds", json!(null)),
        ("-t 5 -t 0", "/timeoutSeconds", json!(null)),
        ("--mem=4096", "/resources/memory", json!("4Gi")),
        ("--mem 500mb", "/resources/memory", json!("500Mi")),
        ("--mem=1025K", "/resources/memory", json!("2Mi")),
        ("--mem-per-cpu=2G -c4 -n 3", "/resources", json!({"cpu": "12", "memory": "24Gi"})),
        ("--mem-per-gpu=8G --cpus-per-gpu=3 -G2", "/resources", json!({"cpu": "6", "memory": "16Gi", "gpu": 2})),
        ("-c 2 --tmp=1T", "/resources", json!({"cpu": "2", "memory": "4Gi", "disk": "1024Gi"})),
        ("--gres=gpu", "/resources/gpu", json!(1)),
        ("--gres=tmp:5,gpu:a100:4", "/resources/gpu", json!(4)),
        ("--gres=gpu:2080ti", "/agentSelector", json!({"gpu_model": "2080ti"})),
        ("--gpus-per-node=h100:8", "/agentSelector", json!({"gpu_model": "h100"})),
        ("-N2 --gpus=6", "/resources/gpu", json!(3)),
        ("-N2 -n8 --gpus-per-task=1", "/resources/gpu", json!(4)),
        ("-n4 --ntasks-per-gpu=2", "/resources/gpu", json!(2)),
        ("--gpus=8 --gpus-per-node=4", "/nodes", json!(2)),
        ("-n 7 --tasks-per-node=3", "/env/SLURM_TASKS_PER_NODE", json!("3,2(x2)")),
        ("--nodes=2-4 --ntasks-per-node=4", "/env/SLURM_NTASKS", json!("8")),
        ("-N 4 -n 2", "/nodes", json!(2)),
        ("-N 1", "/nodes", json!(null)),
        ("-a 0-9%2", "/array", json!({"count": 10, "parallelism": 2, "onFailure": "Continue"})),
        (
            "--array=9,1-5:2,3",
            "/array",
            json!({"values": ["1", "3", "5", "9"], "parallelism": 4, "onFailure": "Continue"}),
        ),
        ("--array=10-100000:10", "/array", json!({"count": 10_000, "parallelism": 1000, "onFailure": "Continue"})),
        ("--array=10-100000:10", "/env/SLURM_ARRAY_TASK_STEP", json!("10")),
        ("-C '(a100|h100)&ib'", "/constraints", json!([any_of(&["a100", "h100"]), any_of(&["ib"])])),
        ("-x gpu[08-10,12],b", "/constraints/0/values", json!(["gpu08", "gpu09", "gpu10", "gpu12", "b"])),
        ("-w a[1-2]", "/nodes", json!(2)),
        ("-t 9 --signal=B:SIGUSR1@90", "/env/SBATCH_SIGNAL", json!("B:USR1@90")),
        ("-t 9 --signal=15", "/env/SBATCH_SIGNAL", json!("TERM@60")),
        ("--requeue", "/retries/onExitCodes", json!([75])),
        ("--no-requeue", "/retries", json!(null)),
        ("--out 'a b'\\ c#comment", "/env/SBATCH_OUTPUT", json!("a b c")),
        ("-Qo \"#1\" # -o other", "/env/SBATCH_OUTPUT", json!("#1")),
        ("-D /data --export=ALL,A=b=c", "/env/A", json!("b=c")),
        ("-J '$(reboot)'", "/env/SLURM_JOB_NAME", json!("$(reboot)")),
    ] {
        let step = step_of(&import(options).unwrap());
        assert_eq!(step.pointer(pointer).unwrap_or(&Value::Null), &expected, "{options}");
    }
}

#[test]
fn errors_name_the_line_and_the_option() {
    for (options, part) in [
        ("--time=1h", "--time must be minutes"),
        ("--time=99999999-00", "--time must be minutes"),
        ("--mem=1.5G", "--mem must be a whole number"),
        ("--mem=1G --mem-per-cpu=1G", "does not go with --mem"),
        ("--mem-per-gpu=1G", "needs GPUs"),
        ("--gress=gpu:1", "did you mean --gres?"),
        ("--cpus=4", "write the name out"),
        ("--gres=gpu:$N", "--gres must be a number"),
        ("--gres=gpu:a:1,gpu:b:1", "names GPUs twice"),
        ("-a 5-1", "--array must be"),
        ("-a 0-4000000000", "up to 100000 ids"),
        ("-a 0-1 -N2", "several nodes"),
        ("-x n[0-4000000000]", "up to 256 names"),
        ("--signal=KILL", "one of HUP"),
        ("-J two words", "\"words\" is no option"),
        ("\u{2013}-time=5", "type the dashes"),
        ("-J 'open", "is not closed"),
        ("-J", "needs a value"),
        ("--hold=yes", "takes no value"),
        ("-Y", "-Y is no option"),
        ("hetjob", "groups"),
    ] {
        let error = import(options).unwrap_err();
        assert!(error.starts_with("line 2: ") && error.contains(part), "{options}: {error}");
    }
}

#[test]
fn whatever_does_not_carry_over_is_named_with_its_line() {
    let script = "#!/bin/bash\n#SBATCH -p gpu --mem=1G --site-option secret\n #SBATCH -t 5\n##SBATCH -t 6\n\n\
                  #SBATCH -C [a*2&b] -d afterok:1\nmodule load cuda\n#SBATCH -t 7\nn=$(squeue | wc -l) # x\n# sbatch\n";
    let imported = convert_script(&submission(script)).unwrap();
    let starts = [
        "line 2: --site-option: not carried over",
        "line 2: --partition: not carried over",
        "line 3: ignored",
        "line 6: --dependency: not carried over, so the job is suspended",
        "line 6: --constraint: not carried over",
        "line 7: module",
        "line 8: ignored, as by sbatch, since line 7 has a command",
        "line 9: squeue",
    ];
    assert_eq!(imported.notes.len(), starts.len(), "{:#?}", imported.notes);
    for (note, start) in imported.notes.iter().zip(starts) {
        assert!(note.starts_with(start) && !note.contains("secret"), "{note}");
    }
    assert_eq!(imported.manifests[0]["spec"]["suspend"], true);
    let step = step_of(&imported);
    assert_eq!((&step["timeoutSeconds"], &step["files"][0]["content"]), (&Value::Null, &json!(script)));
}

#[test]
fn variables_that_are_not_set_and_steps_that_would_share_gpus_are_named() {
    let script = "#!/bin/bash\n#SBATCH --mem=1G -c2\nOUT=$SCRATCH/${SLURM_JOB_ID}-$SLURM_JOB_QOS-${SEED:-0}\n\
                  srun --gres=gpu:1 \\\n  ./a $OUT $HOME $SLURM_CPUS_PER_TASK $SLURM_TMPDIR &\n";
    let notes = convert_script(&submission(script)).unwrap().notes;
    assert!(notes.len() == 2 && notes[0].contains("lacks: SCRATCH, SLURM_JOB_QOS;"), "{notes:?}");
    assert!(notes[1].starts_with("line 4: srun: steps start at once"), "{notes:?}");
    assert!(import("-N3 -w a,b").unwrap_err().contains("fewer names"));
}

#[test]
fn the_longest_script_fits_in_a_launch() {
    let script = format!("#!/bin/sh\n{}", "#".repeat(super::MAX_SCRIPT_BYTES - 10));
    assert!(convert_script(&submission(&script)).is_ok());
    assert!(convert_script(&submission(&(script + "#"))).unwrap_err().contains("64 KiB"));
}

#[test]
fn the_command_line_wins_over_the_script() {
    let options = vec!["-t 2 --mem-per-cpu=1G".into(), "-c3".into()];
    let imported = convert_script(&Submission { options, ..submission("#!/bin/sh\n#SBATCH -t 1 --mem=9G\ntrue") });
    let step = step_of(&imported.unwrap());
    assert_eq!((&step["timeoutSeconds"], &step["resources"]["memory"]), (&json!(120), &json!("3Gi")));
}

#[test]
fn a_script_always_gets_a_folder_that_outlasts_it_and_that_its_nodes_share() {
    let workspace = |options: &str| {
        let script = format!("#!/bin/sh\n#SBATCH {options}\ntrue");
        let imported = convert_script(&Submission { script, ..Submission::default() })?;
        Ok::<_, String>(imported.manifests[0]["spec"]["workspace"].clone())
    };
    assert_eq!(workspace("-D relative"), Ok(json!({"size": "10Gi"})));
    assert_eq!(workspace("-N2 -D /data"), Ok(Value::Null));
    assert!(workspace("-N2").unwrap_err().contains("--shared-path"));
}

#[test]
fn a_script_that_was_saved_on_windows_or_copied_from_a_page_gives_the_same_job() {
    let clean = "#!/bin/bash\n#SBATCH --time=5 --mem=1G\nsrun ./train\n";
    let expected = convert_script(&submission(clean)).unwrap().manifests;
    for saved in [clean.replace('\n', "\r\n"), clean.replace('\n', "\r"), format!("\u{feff}\n{clean}")] {
        assert_eq!(convert_script(&submission(&saved)).unwrap().manifests, expected, "{saved:?}");
    }
    assert_eq!(step_of(&import("--mem=1G\u{a0}--time=5").unwrap())["timeoutSeconds"], 300);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    #[test]
    fn any_values_give_printable_notes_or_an_error(
        options in "((-[aCcGJNntwx]|--(gres|mem|signal|nice|ntasks-per-(node|gpu)|gpus-per-task)=)(0|1|4294967295|gpu|[-:,%@|&(\\[\\]é\u{1b}]){1,4} ){1,4}"
    ) {
        let lines = import(&options).map_or_else(|error| vec![error], |imported| imported.notes);
        prop_assert!(lines.iter().all(|line| !line.contains(char::is_control)));
    }
}
