use std::collections::BTreeMap;
use std::sync::Arc;

use proptest::prelude::*;
use serde_json::json;

use super::compiled::Expression;
use crate::api::{MAX_EXPRESSION_LENGTH, StepStatus};

fn steps() -> Vec<StepStatus> {
    let outputs = json!({"files": "a.csv\nb.txt\n\nc.csv", "score": "0.93", "loss": "nan"});
    let steps = json!([
        {"name": "a", "phase": "Succeeded", "reason": "Completed", "exitCode": 0, "outputs": outputs},
        {"name": "pick-best", "phase": "Skipped", "reason": "ConditionFalse"},
    ]);
    serde_json::from_value(steps).unwrap()
}

fn compile(text: &str) -> Result<Expression, String> {
    let parameters = [("lr", "3e-4"), ("n", "3"), ("publish", "true")];
    Expression::new(text, &Arc::new(BTreeMap::from(parameters.map(|(name, value)| (name.into(), value.into())))))
}

fn values(text: &str) -> Result<String, String> {
    Ok(compile(text)?.array_values(&steps())?.join("|"))
}

#[test]
fn expressions_give_what_cel_says() {
    for (text, expected) in [
        ("parameters.lr", "3e-4"),
        ("parameters.publish == 'true' && double(steps.a.outputs.score) > 0.9", "true"),
        ("double(steps.a.outputs.score) < 1 && 1 == 1.0 && 2 >= 1.5 && !!true && --1 == 1", "true"),
        ("steps['pick-best'].phase + '/' + steps['pick-best'].reason", "Skipped/ConditionFalse"),
        ("steps.a.exitCode in [0, 3] ? -int(parameters.n) * 2 % 4 : 0", "-2"),
        ("has(steps['pick-best'].outputs.lr) ? steps['pick-best'].outputs.lr : parameters.lr", "3e-4"),
        ("has(steps.a.exitCode) && !has(steps['pick-best'].exitCode)", "true"),
        ("steps.a.outputs.files", "a.csv|b.txt|c.csv"),
        ("steps.a.outputs.files.split('\\n').filter(f, f.endsWith('.csv')).map(f, 'in/' + f)", "in/a.csv|in/c.csv"),
        ("[1, 2].map(n, string(n * 8)).join(',') + ' x '.trim()", "8,16x"),
        ("['a', 'b'].exists(x, x.contains('b')) && [1].all(n, n > 0) && [1, 1].exists_one(n, n == 1)", "false"),
        ("'Llama-3'.lowerAscii().startsWith('llama') && 'Llama-3'.contains('-')", "true"),
        ("size(['a'] + []) + 'ab'.size() + size('a,b'.split(','))", "5"),
        ("[0.5, 1e-3]", "0.5|0.001"),
        ("double(steps.a.outputs.loss) < 1.0", "false"),
        ("has(steps.a.outputs.`best-loss`) || has(steps.`pick-best`.outputs.`a.json`)", "false"),
        ("[]", ""),
    ] {
        assert_eq!(values(text).as_deref(), Ok(expected), "{text}");
    }
}

#[test]
fn a_mistake_is_found_before_anything_runs_and_comes_with_its_fix() {
    for (text, fix) in [
        ("parameters.publish == true", "compare them with text"),
        ("parameters.n > 2", "convert with int(...)"),
        ("'run-' + steps.a.exitCode", "string(...)"),
        ("double(parameters.lr) * 2", "write 2.0 for 2"),
        ("parameters.publsh", "did you mean publish?"),
        ("parameter.lr", "did you mean parameters?"),
        ("steps.a.output.files", "did you mean outputs?"),
        ("adam", "put plain text in quotes"),
        ("parameters.lr.startswith('3')", "did you mean startsWith?"),
        ("trim(parameters.lr)", "write VALUE.trim(...)"),
        ("{{parameters.lr}}", "without {{ }}"),
        ("parameters.lr ==", "does not parse as CEL at column"),
        ("parameters.lr = '1'", "does not parse as CEL at column"),
        ("steps.a.exitCode != null", "has(...)"),
        ("has(steps.a.outputs['best-loss'])", "in backquotes"),
        ("steps.a.outputs.score > '0.9'", "convert both"),
        ("steps.a.phase == 'succeeded'", "did you mean Succeeded?"),
        ("[1, 'a']", "one type"),
        ("[1].map(a, [1].map(b, a))", "loop within a loop"),
        ("Thing{a: 1}", "use only text"),
    ] {
        let error = compile(text).err().unwrap_or_default();
        assert!(error.contains(fix), "{text} gave {error:?}");
    }
}

#[test]
fn a_failure_at_run_time_shows_the_values() {
    for (text, cause) in [
        ("int(steps.a.outputs.score)", "no such number; steps.a.outputs.score is \"0.93\""),
        ("steps['pick-best'].outputs.lr", "write has(steps[\"pick-best\"].outputs.lr) ?"),
        ("parameters.lr.split(',')[1]", "no item at that index"),
        ("steps.a.outputs['best-loss']", "write has(steps.a.outputs.`best-loss`) ?"),
        ("-(-9223372036854775807 - 1)", "too large"),
        ("'\\u0000'", "NUL"),
    ] {
        let error = values(text).unwrap_err();
        assert!(error.contains(cause), "{text} gave {error:?}");
    }
}

#[test]
fn no_expression_of_the_allowed_length_overflows_the_stack() {
    for (before, after) in [
        ("(", ")"),
        ("[", "]"),
        ("1+", ""),
        ("!", ""),
        ("-", ""),
        ("a.", ""),
        ("", "[0]"),
        ("1?1:", ""),
        ("size(", ")"),
        ("", "||1"),
        ("", ".a()"),
        ("{1:", "}"),
    ] {
        let times = (MAX_EXPRESSION_LENGTH - 1) / (before.len() + after.len());
        let text = format!("{}1{}", before.repeat(times), after.repeat(times));
        let result = values(&text);
        assert!(result.is_err() || ["(", "-"].contains(&before), "{before}1{after}");
    }
}

#[rustfmt::skip]
const TOKENS: [&str; 44] = [
    "parameters.n", "steps.a.outputs.files", "steps.a.exitCode", "x", "1", "0", "9223372036854775807", "1.5", "'a'",
    "''", "'\\n'", "true", "[", "]", "(", ")", "{", "}", ",", ".", "?", ":", "+", "-", "*", "/", "%", "!", "==", "<",
    "&&", " in ", "has(", "int(", "size(", ".split(", ".join(", ".map(x,", ".filter(x,", ".all(", "'", "\\", "é", "\n",
];

proptest! {
    #[test]
    fn no_text_makes_the_parser_or_the_evaluator_panic(tokens in proptest::collection::vec(proptest::sample::select(&TOKENS[..]), 0..9)) {
        let text = tokens.concat();
        prop_assert!(values(&text).err().is_none_or(|error| !error.is_empty()));
    }
}

#[test]
fn a_loop_over_a_reason_costs_as_much_as_one_over_a_text_of_that_length() {
    let cost = |text: &str| compile(&format!("{text}.split('').map(x, size(steps.a.outputs.files))")).unwrap().cost;
    assert!(cost("steps.a.reason") >= cost("'ArraySizeMismatch'"));
}
