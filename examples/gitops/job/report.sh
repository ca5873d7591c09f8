#!/bin/sh
cat model.txt
