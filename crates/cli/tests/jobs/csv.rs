//! Inputs from a CSV file, and results as CSV.

use serde_json::{Value, json};

use crate::support::*;

const PRINT: &str = "-k --from-csv runs.csv -- printf %s|%s\\n {rate} {data_file/.}";

/// The rows of `csv`, as Python's own reader finds them.
fn read_with_python(world: &World, csv: &str) -> Vec<Value> {
    world.write("results.csv", csv);
    let program = "import csv, json; print(json.dumps(list(csv.DictReader(open('results.csv', newline='')))))";
    world.command("python3").args(["-c", program]).json().as_array().unwrap().clone()
}

#[test]
fn a_table_gives_the_same_tasks_however_it_was_saved() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    let tabs = "\u{feff}rate\tdata file\r\n0.1\tin/ä, b.txt\r\n-2\t$(id).txt\r\n";
    let files: [Vec<u8>; 4] = [
        "rate,data_file\n0.1,\"in/ä, b.txt\"\n-2,$(id).txt".into(),
        "\u{feff}Runs of May;;\r\n;;\r\nData File;Note;RATE\r\nin/ä, b.txt;1,5; 0.1\r\n;;\r\n$(id).txt;;-2\r\n".into(),
        ",rate,data-file\n0,0.1,\"in/ä, b.txt\"\n1,-2,$(id).txt\n\n".into(),
        tabs.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for file in files {
        world.write("runs.csv", file);
        assert_eq!(world.outboard(&format!("map {PRINT}")).ok(), "0.1|ä, b\n-2|$(id)\n");
    }
    let piped = r#"printf 'rate\n7\n8\n' | "$0" map -k --from-csv - -- echo '{"r":{rate}}' {1} '${rate}' ::: x y"#;
    let out = world.command("sh").args(["-c", piped, OUTBOARD]).ok();
    assert_eq!(out.replace(" ${rate}\n", ";"), r#"{"r":7} x;{"r":8} x;{"r":7} y;{"r":8} y;"#);
}

#[test]
fn a_table_that_could_be_misread_runs_nothing() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    let cases: [(&[u8], &[&str]); 10] = [
        (b"rat,data_file\n1,a\n", &["{rate}", "the columns are rat, data_file"]),
        (b"1,a\n2,b\n", &["{rate}", "add a header row"]),
        (b"rate,data_file,Rate\n1,a,2\n", &["two columns", "rate"]),
        (b"rate,data_file\n1,a\n\n0,5,b\n", &["line 4 has more cells"]),
        (b"rate,data_file\n1,a\nTotal\n", &["line 3 has no cell for the column data_file"]),
        (b"rate,data_file\n1,\"a\n2,b\n", &["quote on line 2"]),
        (b"rate,data_file\n1,caf\xe9\n", &["line 2", "UTF-8"]),
        (b"rate,data_file\n#DIV/0!,a\n", &["line 2 has #DIV/0! for rate"]),
        (b"PK\x03\x04\0", &["save the sheet as CSV"]),
        (b"rate;data_file\n1,5E-03;a\n", &["line 2 has 1,5E-03 for rate", "--commas=decimal"]),
    ];
    for (file, complaints) in cases {
        world.write("runs.csv", file);
        let error = world.outboard(&format!("map {PRINT}")).error();
        assert_has(&error, complaints);
        assert_has(&error, &["runs.csv"]);
    }
    assert_has(&world.outboard("map --from-csv runs.csv -- echo {}").error(), &["names no column"]);
    assert_has(&world.outboard("map --csv runs.csv -- echo {rate}").error(), &["--from-csv runs.csv"]);
    world.write("code.csv", "word\na;touch ran\n");
    assert_has(&world.script("map --from-csv code.csv", "echo {word}").error(), &["as code"]);
    assert_has(&world.outboard("jobs show").error(), &["there are no jobs"]);

    assert_eq!(world.outboard(&format!("map --commas=decimal {PRINT}")).ok(), "1.5E-03|a\n");
    assert_eq!(world.outboard(&format!("map --commas=keep {PRINT}")).ok(), "1,5E-03|a\n");
}

#[test]
fn resuming_runs_only_new_rows_and_refuses_other_columns() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    let map =
        || world.script("map -k --resume --from-csv runs.csv", "echo {a}{b} | tee -a ran; [ {a} != 3 -o -e fixed ]");
    world.write("runs.csv", "a,b\n1,2\n3,4\n");
    assert_eq!(map().end().status.code(), Some(1));
    world.write("fixed", "");
    assert_eq!(world.outboard("map --resume=1").ok(), "12\n34\n");
    world.write("runs.csv", "A;B\n5;6\n3;4\n1;2\n");
    assert_eq!(map().ok(), "56\n34\n12\n");
    world.write("runs.csv", "b,a\n1,2\n");
    assert_has(&map().error(), &["job 1 had the columns [a, b]", "[b, a]"]);
    assert_eq!(world.lines("ran"), ["12", "34", "34", "56"]);
    assert_eq!(world.outboard("jobs show --json").json()["columns"], json!(["a", "b"]));
}

#[test]
fn results_have_a_row_for_each_task_and_hold_no_formula() {
    let world = World::new();
    let [server] = world.pool(["--simulate 1"]);
    world.write("runs.csv", "State,=note\nnumber,-1\nlines,\"a,\"\"b\"\"\"\nformula,@x\nlong,\n");
    let script = r#"case {state} in number) echo -0.25 ;; lines) printf 'a;"b"\n\033c\n'; exit 3 ;;
                    formula) echo =1+1 ;; long) seq 10000 ;; esac"#;
    let ended = world.script("map --csv --from-csv runs.csv", script).end();
    assert_eq!(ended.status.code(), Some(1));
    assert_eq!(ended.out, world.outboard("jobs show --csv").ok());
    let header = "task,input_State,'=note,state,exit_status,attempts,seconds,gpu,gpu_name,error,stdout,truncated";
    assert_eq!(ended.out.lines().next(), Some(header));

    let rows = read_with_python(&world, &ended.out);
    let fields = ["task", "input_State", "'=note", "state", "exit_status", "error", "stdout", "truncated"];
    assert_eq!(
        json!(Vec::from_iter(rows[..3].iter().map(|row| fields.map(|field| &row[field])))),
        json!([
            ["1", "number", "-1", "succeeded", "0", "", "-0.25", "false"],
            ["2", "lines", "a,\"b\"", "failed", "3", "exit status 3", "a;\"b\"\n\\u{1b}c", "false"],
            ["3", "formula", "'@x", "succeeded", "0", "", "'=1+1", "false"],
        ])
    );
    let long = rows[3]["stdout"].as_str().unwrap();
    assert_eq!((long.len(), long.ends_with("9999\n10000"), &rows[3]["truncated"]), (31_999, true, &json!("true")));
    assert_eq!(rows[0]["gpu"], format!("{}#0", server.endpoint));

    let lists = read_with_python(&world, &world.outboard("map --csv -- echo ::: a ::: b").ok());
    assert_eq!(["input1", "input2", "stdout"].map(|field| &lists[0][field]), ["a", "b", "a b"]);
    assert_eq!(read_with_python(&world, &world.outboard("each --csv -- true").ok())[0]["rank"], "0");
}
