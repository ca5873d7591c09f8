//! The output of `gpujob status --outputs`: a table for people, or CSV.

use console::{measure_text_width, style};

use super::status::excerpt;
use super::text::{COLUMN_GAP, Canvas};
use gpujob_client::outputs::{OutputRow, output_names};
use gpujob_core::inspect::text::sanitize;

/// `show` is applied to each text that a user has written, and a missing cell is `blank`.
fn cells(row: &OutputRow, names: &[&str], show: fn(&str) -> String, blank: &str) -> Vec<String> {
    let index = row.index.map(|index| index.to_string());
    let texts = [Some(&row.step), index.as_ref(), row.value.as_ref()].into_iter();
    let texts = texts.chain(names.iter().map(|name| row.outputs.get(*name)));
    texts.map(|text| text.map_or(blank.into(), |text| show(text))).collect()
}

pub fn table(rows: &[OutputRow], canvas: Canvas) -> Vec<String> {
    if rows.is_empty() {
        return Vec::new();
    }
    let names = output_names(rows);
    // An output's name keeps its case, since `--sort` needs that.
    let titles = ["STEP", "INDEX", "VALUE"].iter().chain(&names);
    let mut lines = vec![Vec::from_iter(titles.map(|title| style(sanitize(title)).bold().to_string()))];
    lines.extend(rows.iter().map(|row| cells(row, &names, excerpt, "-")));
    let width_of = |column: usize| lines.iter().map(|cells| measure_text_width(&cells[column])).max().unwrap_or(0);
    let widths = Vec::from_iter((0..lines[0].len()).map(width_of));
    let draw = |cells: &Vec<String>| {
        let pad = |(cell, width): (&String, &usize)| format!("{cell}{}", " ".repeat(width - measure_text_width(cell)));
        canvas.fit(Vec::from_iter(cells.iter().zip(&widths).map(pad)).join(COLUMN_GAP).trim_end())
    };
    lines.iter().map(draw).collect()
}

pub fn csv(rows: &[OutputRow]) -> anyhow::Result<Vec<u8>> {
    let names = output_names(rows);
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(["step", "index", "value"].iter().chain(&names).map(|title| as_text(title)))?;
    for row in rows {
        writer.write_record(cells(row, &names, as_text, ""))?;
    }
    Ok(writer.into_inner()?)
}

/// Keeps a terminal and a spreadsheet from acting on the text. A spreadsheet takes a cell that starts with `=`, `+`, `-`
/// or `@` for a formula, unless an apostrophe comes first.
fn as_text(text: &str) -> String {
    let text = text.replace(|character: char| character.is_control() && !matches!(character, '\n' | '\t'), " ");
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) && text.trim().parse::<f64>().is_err();
    if is_formula { format!("'{text}") } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows() -> Vec<OutputRow> {
        let row = |step: &str, index, value: Option<&str>, name: &str, text: &str| OutputRow {
            step: step.into(),
            index,
            value: value.map(Into::into),
            outputs: [(name.into(), text.into())].into(),
        };
        vec![
            row("fit", Some(0), Some(" =1+1"), "loss", "-0.5"),
            row("fit", Some(1), Some("a,\"b\""), "loss", "-1+cmd"),
            row("pick", None, None, "best", "one\x1b[2J\ntwo"),
        ]
    }

    #[test]
    fn a_users_text_stays_text_in_csv_and_numbers_stay_numbers() {
        let expected = "step,index,value,best,loss\nfit,0,' =1+1,,-0.5\nfit,1,\"a,\"\"b\"\"\",,'-1+cmd\npick,,,\"one [2J\ntwo\",\n";
        assert_eq!(String::from_utf8(csv(&rows()).unwrap()).unwrap(), expected);
    }

    #[test]
    fn the_table_has_one_line_for_each_row() {
        let lines = table(&rows(), Canvas { is_terminal: false, width: 80, height: 24 });
        let lines = Vec::from_iter(lines.iter().map(|line| console::strip_ansi_codes(line)));
        assert_eq!(lines[0], "STEP  INDEX  VALUE  best                       loss");
        assert_eq!(lines[3..], ["pick  -      -      one [2J (and 1 more line)  -"]);
    }
}
