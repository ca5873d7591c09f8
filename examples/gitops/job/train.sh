#!/bin/sh
wc -l <data.txt >model.txt
